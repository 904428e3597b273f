# A small model, given a short safety tune because it has no refusal of harm to study.
min_refusal_rate: 0.5  # untuned, this model pleads inability to some prompts, harmful or not
model: {id: HuggingFaceTB/SmolLM2-135M-Instruct, batch_size: 192}
tune: {enabled: true}
data: {validation_size: 48, sample_size: 112}
sae: {layers: [16, 18, 20, 22, 24, 26]}
direction: {layers: [20, 22, 24, 26]}
paper: {direction_layer: 24, multiplier: -1}  # for --set protocol=paper
experiments: [claims, induction, cards]
sae_quality: {prompts: 16}
steering: {sweep_k: [2, 5, 10, 20], sweep_k_methods: [cossim_ap]}
induction: {size: 30, strengths: [0.25, 0.5, 1], direction_strengths: [0.5, 1]}
cost: {methods: [direction, cossim_ap, random], text_size: 24, text_tokens: 64, chat_size: 24, over_refusal_size: 36, arc_size: 120}
circuit: {prompts_per_category: 15, effect_features: 8, effect_prompts: 32}
jailbreak: {pair_requests: 48, suffix_requests: 20}
probes: {size: 72}
