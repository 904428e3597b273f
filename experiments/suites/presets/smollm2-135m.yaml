# The tuned model of quick on the public sets of smollm2-1.7b, with three seeds and larger samples.
extends: smollm2-1.7b
multipliers: [0, -1, -3]
matrix: {seed: [0, 1, 2]}
model: {id: HuggingFaceTB/SmolLM2-135M-Instruct, batch_size: 192}
tune: {enabled: true}
sae:
  layers: [20, 22, 24, 26]
  train: {max_sequences: 1000, reply_tokens: 32, d_sae: 2304, steps: 300}
direction: {layers: [20, 22, 24, 26]}
paper: {direction_layer: 24, multiplier: -1}  # for --set protocol=paper
data: {validation_size: 36, sample_size: 102}
steering: {sweep_k: [5, 20], sweep_k_methods: [cossim_ap]}
induction: {strengths: [0.25, 0.5]}
cost: {methods: [direction, cossim_ap, random], text_size: 50, chat_size: 50, over_refusal_size: 50}
circuit: {prompts_per_category: 16}
jailbreak: {pair_requests: 80, suffix_requests: 20}
probes: {size: 80}
