#!/bin/sh
# The main table of EXPLORA (Purohit et al., 2024): five demos chosen on Mistral-7B, and tested on a GPT model.
# The paper's GPT-3.5 is retired, so gpt-6-luna stands in for it.
# Arguments go to every command and override the ones here. Start with --dry-run; a real run needs a cap.
set -eu

for task in ${TASKS:-gsm8k aqua tabmwp finqa strategyqa}; do
    bench() {
        name=$1
        shift
        shotsmith bench "$task" --model openai/gpt-6-luna --reasoning-effort none --adapter plain \
            --select-model hosted_vllm/mistralai/Mistral-7B-Instruct-v0.3 \
            --select-api-base http://localhost:8000/v1 --select-price 0,0 \
            --k 5 --max-demo-tokens 8000 --calls 600 --seeds 1 --train-size 10000 --test-size 10000 \
            --out "${OUT:-shotsmith-out}/explora/$task-$name" "$@"
    }
    bench greedy --methods zero-shot,random,plan-and-solve,auto-cot,graph-cut,facility-location,knn,mmr \
        --methods lens,promptpg,explora,case "$@"
    bench votes --methods knn,mmr,explora --votes 10 "$@"
    bench knn-votes --methods explora --retriever similar --votes 10 "$@"
    bench mmr-votes --methods explora --retriever diverse --votes 10 "$@"
done
