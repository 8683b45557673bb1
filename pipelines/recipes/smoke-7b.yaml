# Runs every GPU stage at the paper's model size, in bfloat16, on one 80 GB GPU. It needs no download:
# the weights are random and the houses are generated, so the scores are not meaningful.

model:
  backbone: {weights: random}
  spatial: {weights: random}

simulator: {backend: builtin}
resources: {workers: 1, gpus: 1, cpus: 4}

stages:
  houses: {kind: generate, houses: 4, rooms: 3, episodes_per_scene: 8}
  unseen: {kind: generate, houses: 8, rooms: 3, episodes_per_scene: 24}

  demonstrations: {kind: demonstrations, episodes: houses}
  cache: {kind: cache, trajectories: demonstrations}
  train:
    kind: train
    trajectories: demonstrations
    steps: 6
    windows: 8
    learning_rate: 1e-4
    colour_jitter: 0.2
    lora: {rank: 16, alpha: 32}  # AdamW's state for all 8 billion weights does not fit one GPU.
    zero: 1
    activation_checkpointing: true
    row_tokens: 2048
    log_every: 1
    snapshot_every: 3

  dagger: {kind: dagger, episodes: houses, checkpoint: train, max_steps: 64, expert_share: 0.75}
  eval: {kind: eval, episodes: unseen, checkpoint: train, max_steps: 60}
  report: {kind: report, videos: 2}
