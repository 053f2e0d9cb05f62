#!/bin/bash
# Llama 3.1 70B on eight nodes, as such a run is often first set up. `loadmaster train --from` reads it.
export CUDA_DEVICE_MAX_CONNECTIONS=1

NNODES=8
GPUS_PER_NODE=8
TP=8
PP=4
MICRO_BATCH=1

MODEL_ARGS=(
    --num-layers 80
    --hidden-size 8192
    --ffn-hidden-size 28672
    --num-attention-heads 64
    --group-query-attention
    --num-query-groups 8
    --vocab-size 128256
    --untie-embeddings-and-output-weights
    --normalization RMSNorm
    --swiglu
    --disable-bias-linear
    --position-embedding-type rope
    --rotary-base 500000
    --max-position-embeddings 8192
    --attention-dropout 0.0
    --hidden-dropout 0.0
)

RUN_ARGS="--tensor-model-parallel-size $TP --pipeline-model-parallel-size $PP --sequence-parallel"
RUN_ARGS+=" --use-distributed-optimizer --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"

torchrun --nnodes $NNODES --nproc-per-node $GPUS_PER_NODE --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" \
    pretrain_gpt.py "${MODEL_ARGS[@]}" $RUN_ARGS \
    --seq-length 8192 \
    --micro-batch-size $MICRO_BATCH \
    --global-batch-size $((16 * NNODES)) \
    --bf16 \
    --lr 1.5e-4 --train-iters 100000 \
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model "$TOKENIZER" \
    --data-path "$DATA_PATH" --split 99,1,0
