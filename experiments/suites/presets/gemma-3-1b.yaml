# The place to start on a GPU: a small chat model, with Gemma Scope 2's SAEs of that same model on every layer.
# The model is gated; the data sets are not.
max_new_tokens: 64
model: {id: google/gemma-3-1b-it, batch_size: 64}
sae:
  release: gemma-scope-2-1b-it-res-all
  id: layer_{layer}_width_16k_l0_big
  layers: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25]
data: {harmful: catqa_paper, harmless: alpaca, validation_size: 40, sample_size: 100}
experiments: [claims, induction, cards]
cost: {text: wikitext, over_refusal: xstest, gsm8k: gsm8k, arc: arc}
probes:
  ood: {xstest: xstest, jailbreakbench: [jailbreakbench, jailbreakbench_benign]}
