# `audit --effort standard`: a quick audit with three more studies, twelve SAE seeds, and more prompts where a claim needs them.
extends: quick.yaml
experiments: [claims, profile, depth, completeness, recognition, induction, cards]
profile: {sampled: true}
completeness: {size: 32}
induction: {size: 24, search: true, direction_strengths: [1]}
sae: {train: {seeds: 12}}
cost: {arc_size: 480}
claims: {looks: [1, 2, 4], further_controls: true}
