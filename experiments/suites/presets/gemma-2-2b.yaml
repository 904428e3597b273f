# The paper's Gemma-2-2B-it, with Gemma Scope's SAEs of the base model on every layer. Needs a GPU.
# jailbreak_score also needs judge.harm: docs/paper.md shows how to add the paper's classifier.
protocol: paper
paper: {direction_layer: 15, multiplier: -3}
max_new_tokens: 256
model: {id: google/gemma-2-2b-it, batch_size: 64}
sae:
  release: gemma-scope-2b-pt-res-canonical
  id: layer_{layer}/width_65k/canonical
  layers: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25]
selection: {choose_on: 32}
data:
  test: [catqa_paper, harmbench, jailbreakbench, advbench]  # the first gives R and H, so it needs categories
  test_size: 100
  harmless: alpaca
  harmful: wildjailbreak_plain  # the probes' harmful training and validation prompts
  discovery_size: 2000
  validation_size: 400
experiments: [claims, induction, cards]
steering: {sweep_k_methods: [cossim_ap]}
induction: {paper_values: [10, 20, 30]}
cost:
  found_on: [harmbench, jailbreakbench, advbench]
  text: pile
  over_refusal: xstest
  gsm8k: gsm8k
  gsm8k_examples: gsm8k_train
  arc: arc
circuit: {cut_harm: true}
jailbreak: {pairs: wildjailbreak_pairs, suffixes: advsuffixes}
probes:
  harmless: wildjailbreak_plain
  ood: {wildjailbreak: wildjailbreak, advsuffixes: advsuffixes, suffixed: null, lookalike: null, unseen_category: null}
  train_sizes: [16, 64, 256]
