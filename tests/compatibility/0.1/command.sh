#!/bin/sh
# The verbs, flags and JSON keys of version 0.1's manual and help. It needs the files that package.py leaves in the working folder.
set -eu

# has KEY...: the JSON on standard input has these keys, at any depth.
has() {
  json=$(cat)
  for key in "$@"; do
    case $json in *"\"$key\":"*) ;; *) echo "no key $key in $json" >&2 && exit 1 ;; esac
  done
}
# ends_with STATUS COMMAND...
ends_with() {
  wanted=$1 status=0 && shift
  "$@" 2>/dev/null || status=$?
  test "$status" = "$wanted"
}

cotan --help | grep -q train
cotan devices --json | has devices device available detail
cotan inspect model.onnx --shape batch=2 --device cpu --precision f32 --compute-units auto --threads 1 --json |
  has inputs outputs parameters name dtype shape trainable note aliases parameter_count trainable_count flops device \
    optional supported plan steps kernel nodes operands results arena_bytes hoisted_bytes
cotan inspect model.onnx --device ane --precision f64 --json | has supported problem
cotan inspect model.onnx --input x.npy --dot | grep -q digraph
cotan run model.onnx --input x=x.npy --output out.npz --json | has device outputs name dtype shape not_finite min mean max
cotan grad model.onnx --input x.npy --wrt x,w --jacobian --output gradients.safetensors --json | grep -q grad.w
cotan check model.onnx --shape x=2x4 --grad --tolerance 0.01 --device cpu --json |
  has tolerance devices device status detail error output
cotan check model.onnx --precision mixed --tolerance 1e-9 --device cpu --json | has node op
cotan bench model.onnx --seconds 0.01 --profile trace.json --json |
  has device precision threads compile_ms median_ms min_ms runs peak_bytes idle_bytes flops
has traceEvents <trace.json
cotan bench model.onnx --input data.npz --train --target y --loss cross-entropy --update-statistics --steps 2 \
  --output losses.npz --seconds 0.01 --json | has median_ms

train() { cotan train model.onnx --data data.npz --target y "$@"; }
train --loss cross-entropy --eval data.npz --epochs 2 --batch 2 --accumulate 2 --optimizer sgd --lr 0.1 --momentum 0.5 \
  --nesterov --weight-decay 0.01 --warmup 1 --schedule cosine --clip 1 --label-smoothing 0.1 --seed 1 --no-shuffle \
  --update-statistics --recompute --checkpoint checkpoints --checkpoint-every 60 --log log.jsonl --output tuned.onnx --json |
  has device steps skipped_steps trained before epochs loss samples_per_second eval_loss eval_accuracy output
has step epoch loss lr <log.jsonl
test -f checkpoints/checkpoint.safetensors
train --device cpu,reference --shares 1,1 --json | has workers rank share
train --train-only w --freeze 'norm*' --unfreeze head --lora 2 --lora-alpha 4 --schedule linear --output lora.safetensors
for optimizer in adam adamw lion muon; do train --optimizer "$optimizer" --new-head 5 --pool mean; done

cotan convert tuned.onnx weights.safetensors --json | has output bytes
cotan convert tuned.onnx gradient.onnx --wrt x --shape x=2x4
cotan convert tuned.onnx tuned.mlpackage --precision mixed
cotan demo --text "$0" --steps 2 --seed 1 --device cpu --output demo.onnx --json | has seconds losses sample differences

ends_with 1 cotan run absent.onnx
ends_with 2 cotan run model.onnx --no-such-flag
