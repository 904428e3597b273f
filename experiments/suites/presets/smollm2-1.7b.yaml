# A model that refuses with no tuning, tested on public prompts, with SAEs trained here. Sized for two CPU cores.
multipliers: [-1, -3]
model: {id: HuggingFaceTB/SmolLM2-1.7B-Instruct}
sae:
  layers: [12, 14, 16, 18]
  train: {max_sequences: 448, reply_tokens: 12, d_sae: 2048, steps: 250}
direction: {layers: [14, 16, 18]}
selection: {attribution_prompts: 32}
data:
  harmful: catqa_paper
  harmless: alpaca
  test: [advbench, catqa_paper]  # claims are tested on the first, and it refuses few of CatQA's questions
  discovery_size: 108
  validation_size: 24
  sample_size: 66
experiments: [claims, induction, cards]
sae_quality: {prompts: 6}
steering: {datasets: advbench, methods: [direction, cossim, actdiff, ap, cossim_ap, random], sweep_k: []}
induction: {size: 16, strengths: [1], direction_strengths: [1]}
cost:
  methods: [cossim_ap]
  text: c4
  text_size: 20
  text_tokens: 48
  chat_size: 20
  over_refusal: xstest
  over_refusal_size: 20
  arc_size: 120
circuit: {prompts_per_category: 8, effect_features: 3, effect_prompts: 8}
jailbreak:
  pairs: wildjailbreak_pairs
  pair_requests: 40
  suffixes: advsuffixes
  suffix_requests: 10
  per_request: 1
  max_characters: 400
probes:
  ood: {wildjailbreak: wildjailbreak, xstest: xstest, suffixed: null, lookalike: null, unseen_category: null}
  size: 32
  rewrites: 1
  max_characters: 500
checks: {prompts: 5}
