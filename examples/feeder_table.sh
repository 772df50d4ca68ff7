#!/bin/sh
# The main table of FEEDER (Jin et al., 2025), for one model: retrieval from all the rows ("random") against retrieval
# from the mined pool ("feeder"), and from a random pool of its size, which the paper does not have.
# Arguments go to every command and override the ones here. Start with --dry-run; a real run needs a cap.
set -eu

for task in ${TASKS:-subj sst5 trec}; do
    for retriever in ${RETRIEVERS:-random similar diverse}; do
        for k in ${SHOTS:-1 2 5 10}; do
            shotsmith bench "$task" --model local/EleutherAI/gpt-neo-1.3B --adapter plain \
                --methods random,feeder,random-pool --retriever "$retriever" \
                --k "$k" --seeds 4 --train-size 10000 --test-size 10000 \
                --out "${OUT:-shotsmith-out}/feeder/$task-$retriever-$k" "$@"
        done
    done
done
