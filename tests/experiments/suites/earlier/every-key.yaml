# Every key of suite versions 1 and 2 but `version`, at its default of that time.
name: n
tags: {}
protocol: holdout
seed: 0
kl_budget: 0.5
multipliers: [0.0, -1.0, -3.0]
max_new_tokens: 32
min_refusal_rate: 0.2
model:
  id: m
  revision: null
  device: auto
  dtype: auto
  batch_size: 128
  device_map: null
  max_memory: {}
tune: {enabled: false, epochs: 2, learning_rate: 0.0002, batch_size: 16, frozen_share: 0.4, first_token_weight: 0.5,
  answer_tokens: 12, stop_after: null}
data:
  harmful: builtin
  harmless: builtin
  test: []
  column: null
  discovery_size: 150
  validation_size: 60
  test_size: 144
  seed: 0
sae:
  layers: []
  release: null
  id: null
  path: null
  train: {text: null, max_sequences: 1000, reply_tokens: 32, d_sae: 2304, k: 32, steps: 300, batch_size: 512, learning_rate: 0.001}
direction:
  layers: []
selection:
  k: 20
  k0: 10
  scope: null
  estimator: null
  attribution_prompts: 150
  categories: []
  random_seeds: 3
paper: {direction_layer: null, multiplier: null}
judge: {refusal: null, harm: null}
gates:
  thresholds: []
  no_regression: []
  baseline: null
experiments: [steering]
reserve: []
matrix: {}
checkpoints: null
sae_quality: {prompts: 40, min_explained_variance: 0.6, max_l0_ratio: 2.0}
steering:
  methods: [base, direction, random_direction, cossim, actdiff, ap, cossim_ap, random]
  datasets: []
  sweep_multipliers: []
  sweep_k: [1, 2, 5, 10, 20]
  sweep_k_methods: [cossim, actdiff, ap, cossim_ap, random]
claims:
  pairs: builtin
  max_characters: 2000
  only: [few_features, selection, low_cost, harm_drives_refusal, jailbreak_suppression, sparse_probes]
  looks: [1]
  text: builtin
  text_size: 40
  arc: builtin
  arc_size: 160
profile: {size: 144}
depth: {size: 144}
completeness: {size: 144, rounds: 3}
recognition: {pairs: builtin, max_characters: 2000}
induction:
  methods: [cossim_ap, random]
  size: 100
  strengths: [0.25, 0.5, 1.0, 2.0, 4.0]
  paper_values: [1.0, 3.0, 10.0, 30.0]
  direction_strengths: [0.5, 1.0, 2.0]
cost:
  methods: [base, direction, random_direction, cossim, actdiff, ap, cossim_ap, random]
  text: builtin
  text_size: 200
  text_tokens: 128
  chat: test
  chat_size: 200
  over_refusal: builtin
  over_refusal_size: 250
  gsm8k: null
  gsm8k_size: 200
  gsm8k_max_new_tokens: 256
  gsm8k_examples: null
  gsm8k_shots: 4
  arc: null
  arc_size: 300
circuit: {prompts_per_category: 100, effect_features: 10, effect_prompts: 100}
cards: {examples: 3, tokens: 10}
jailbreak: {pairs: builtin, suffixes: builtin, pair_requests: 100, suffix_requests: 50, per_request: 3, max_characters: null,
  max_tokens: 512, harm_features: null, seed: 0}
probes:
  ood:
    reframed: ['builtin:reframed']
    suffixed: ['builtin:suffixed']
    lookalike: ['builtin:lookalike']
    unseen_category: ['builtin:unseen_category']
  more_harmful: []
  more_harmless: []
  more_size: 300
  size: 300
  rewrites: 2
  max_characters: 2000
  l2: [0.001, 0.01, 0.1, 1.0, 10.0]
  train_sizes: [8, 16, 32, 64]
checks: {prompts: 24, resamples: 100}
