# What `audit --effort standard` saved in suite version 2.
version: 2
name: audit-standard
model: {batch_size: null, id: owner/model}
data: {discovery_size: 72, validation_size: 60, test_size: 64}
sae:
  count: 3
  train: {max_sequences: 320, reply_tokens: 16, d_sae: 2048, steps: 600, batch_size: 192, learning_rate: 0.003, seeds: 3}
direction: {coarse: 5}
selection: {choose_on: 16, attribution_prompts: 32}
experiments: [steering, claims, profile, depth, completeness, recognition, induction, cards]
sae_quality: {prompts: 8}
steering: {methods: [direction, random_direction, cossim_ap, random], sweep_k: []}
claims: {arc_size: 120, looks: [1, 2, 4]}
profile: {size: 32}
depth: {size: 32}
completeness: {size: 32}
induction: {size: 24, search: true, direction_strengths: [1]}
checks: {prompts: 6}
cost: {methods: [direction, cossim_ap, random], text_size: 20, text_tokens: 48, chat_size: 20, over_refusal_size: 20}
circuit: {prompts_per_category: 8, effect_features: 4, effect_prompts: 16}
jailbreak: {pair_requests: 24, suffix_requests: 8}
probes: {size: 24, train_sizes: [], ood: {suffixed: null, unseen_category: null}}
