# `audit --effort standard`: a quick audit with three SAE seeds, and more prompts where a claim needs them.
extends: quick.yaml
sae: {train: {seeds: 3}}
claims: {looks: [1, 2, 4]}
