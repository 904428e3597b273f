# The sizes of `audit --effort quick`. No setting depends on the model.
version: 3
model: {batch_size: null}
data: {discovery_size: 72, validation_size: 60, sample_size: 64}
sae: {count: 3}
direction: {coarse: 5}
selection: {choose_on: 16, attribution_prompts: 32}
experiments: [claims, profile, depth, cards]
sae_quality: {prompts: 8}
steering: {methods: [direction, random_direction, cossim_ap, random], sweep_k: []}
cost: {methods: [cossim_ap], text_size: 40, arc_size: 320, chat: null, over_refusal: null}
circuit: {steer: false, effect_features: 0}
jailbreak: {suffixes: null}
probes: {train_sizes: [], ood: {suffixed: null, lookalike: null, unseen_category: null}}
profile: {size: 32, sampled: false}
depth: {size: 32}
checks: {prompts: 6}
