# Retrieval-augmented answers: two LLMs, which need no profiles, and a search that uses no GPU.
parameters:
  passages: 8

gpus:
  H100: {price_per_hour: 2.5}
  L40S: {price_per_hour: 0.9}

stages:
  - name: rewrite
    model: llama-3.1-8b
    input_tokens: 300
    output_tokens: 30
    limits: {ttft: 300ms}
  - name: search
    time_s: 0.05
  - name: answer
    model: llama-3.1-70b
    weights: fp8
    input_tokens: 300 + 450 * passages
    output_tokens: 400
    limits: {ttft: 2s, tpot: 30ms}
