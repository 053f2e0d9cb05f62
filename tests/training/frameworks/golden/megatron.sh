#!/bin/sh
# llama-3.1-8b on 16 x H100-SXM with megatron@0.21, planned by loadmaster.
# dp=2 tp=2 pp=4 vpp=2 micro_batch=1 zero=1 sequence_parallel=True recompute=12-layers; 128 sequences of 1024
# tokens a step.
# Run it on every node, in the folder of Megatron-LM, with Transformer Engine installed. Its arguments go on to
# Megatron: give the data (--data-path), the tokenizer (--tokenizer-type) and the learning rate (--lr).
set -eu

# One connection starts each collective before the product that hides it.
export CUDA_DEVICE_MAX_CONNECTIONS=1

# The output layer raises without this extension of Apex's, unless the fusion is off.
python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("fused_weight_gradient_mlp_cuda"))' ||
    set -- --no-gradient-accumulation-fusion "$@"

torchrun --nnodes 2 --nproc-per-node 8 \
    --node-rank "${NODE_RANK:?set it to the number of this node, from 0}" \
    --master-addr "${MASTER_ADDR:?set it to the address of node 0}" --master-port "${MASTER_PORT:-29500}" pretrain_gpt.py \
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --vocab-size 128256 --padded-vocab-size 128256 \
    --make-vocab-size-divisible-by 128 --untie-embeddings-and-output-weights \
    --num-attention-heads 32 --group-query-attention --num-query-groups 8 --kv-channels 128 \
    --normalization RMSNorm --norm-epsilon 1e-05 --swiglu --disable-bias-linear --attention-dropout 0.0 \
    --hidden-dropout 0.0 \
    --max-position-embeddings 131072 --position-embedding-type rope --rotary-base 500000 --use-rope-scaling \
    --rope-scaling-factor 8.0 \
    --seq-length 1024 --global-batch-size 128 --micro-batch-size 1 --train-iters 7630 \
    --no-create-attention-mask-in-dataloader \
    --tensor-model-parallel-size 2 --sequence-parallel --context-parallel-size 1 --pipeline-model-parallel-size 4 \
    --pipeline-model-parallel-layout 'E|(t*5|)*3t*6|t*6|t*5|L' \
    --recompute-granularity full --recompute-method block --recompute-num-layers 2 \
    --use-distributed-optimizer \
    --bf16 --accumulate-allreduce-grads-in-fp32 \
    --transformer-impl transformer_engine --attention-backend auto --cross-entropy-loss-fusion \
    --cross-entropy-fusion-impl native \
    --overlap-grad-reduce --overlap-param-gather --tp-comm-overlap \
    "$@"
