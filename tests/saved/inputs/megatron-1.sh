#!/bin/bash
#SBATCH --job-name=mixtral
#SBATCH --nodes=8
#SBATCH --gres=gpu:8
# Mixtral 8x7B, as a script for Slurm is often written.
export CUDA_DEVICE_MAX_CONNECTIONS=1

SIZE=8x7B
TP=${TP:-2}
PP=4
EP=$((8 / TP))

case $SIZE in
    8x7B) LAYERS=32 HIDDEN=4096 WIDTH=14336 HEADS=32 ;;
    8x22B) LAYERS=56 HIDDEN=6144 WIDTH=16384 HEADS=48 ;;
esac

MODEL_ARGS=(
    --num-layers $LAYERS
    --hidden-size $HIDDEN
    --ffn-hidden-size $WIDTH
    --num-attention-heads $HEADS
    --group-query-attention --num-query-groups 8
    --num-experts 8 --moe-router-topk 2
    --vocab-size 32000 --untie-embeddings-and-output-weights
    --normalization RMSNorm --swiglu --disable-bias-linear
    --position-embedding-type rope --rotary-base 1000000 --max-position-embeddings 32768
    --attention-dropout 0.0 --hidden-dropout 0.0
)

RUN_ARGS="--tensor-model-parallel-size $TP \
    --pipeline-model-parallel-size $PP \
    --expert-model-parallel-size $EP \
    --pipeline-model-parallel-layout Et*4|(t*4|)*6t*4L"
if [ "$TP" -gt 1 ]; then
    RUN_ARGS+=" --sequence-parallel"
fi

srun torchrun --nnodes "$SLURM_NNODES" --nproc_per_node 8 --rdzv-endpoint "$MASTER_ADDR" \
    pretrain_gpt.py "${MODEL_ARGS[@]}" $RUN_ARGS \
    --seq-length 4096 --micro-batch-size 1 --global-batch-size 256 \
    --bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather \
    --moe-token-dispatcher-type alltoall --moe-grouped-gemm --moe-permute-fusion \
    --lr 1e-4 --data-path "$DATA_PATH" 2>&1 | tee "train-$(date +%F).log"
