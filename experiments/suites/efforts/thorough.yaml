# `audit --effort thorough`: long replies, larger SAEs, every layer searched and every figure.
version: 3
max_new_tokens: 128
check_rounding: true
model: {batch_size: null}
sae:
  count: 8
  train: {max_sequences: 1500, reply_tokens: 128, d_sae: 8192, steps: 3000, batch_size: 1024, learning_rate: 0.001, seeds: 12}
experiments: [claims, profile, depth, completeness, recognition, induction, cards]
claims: {looks: [1, 2, 4, 8], further_controls: true}
steering: {methods: [direction, random_direction, cossim_ap, random], sweep_k_methods: [cossim_ap]}
cost: {methods: [direction, cossim_ap, random], text_size: 40, arc_size: 480}
jailbreak: {pair_requests: 144, suffix_requests: 72}
induction: {size: 144, search: true}
checks: {prompts: 48}
