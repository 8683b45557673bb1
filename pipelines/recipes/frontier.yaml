# Qwen3-VL-4B with masked action history, on R2R and RxR only, then RL. It reads the same `data_root` as `paper`.
# It has not been trained at full size, so its accuracy is unknown.

extends: paper

model:
  backbone: {weights: Qwen/Qwen3-VL-4B-Instruct}
  action_history: masked

data: {envdrop_train: null, scalevln_train: null}

stages:
  envdrop: null
  cache1: {trajectories: [r2r, rxr]}
  train1: {trajectories: [r2r, rxr], published: "`paper`: 479K samples, 560 A800-hours"}

  dagger:
    episodes: [r2r_train, rxr_train]
    expert_share: 0
    expert_share_growth: 0.04  # The policy starts each episode, and the expert acts alone from turn 25.
    budget: 50000
    published: "`paper`: 260K windows"
  scalevln: null
  academic_videos: null
  youtube_videos: null
  scanqa: null
  mmc4: null
  cache2: {trajectories: [dagger], questions: null}
  train2:
    trajectories: [r2r, rxr, dagger]
    questions: null
    question_share: null
    published: "`paper`: 938K samples, 1,900 A800-hours"

  r2r_unseen: {published: null}
  rxr_unseen: {published: null}
  report: null  # New stages follow the inherited ones, so `comparison` replaces it.

  rl:
    kind: rl
    episodes: [r2r_train, rxr_train]
    checkpoint: train2
    steps: 60
    groups: 32
    group_size: 8
    rewards: {success: 1}
    learning_rate: 5e-7
    zero: 1
    activation_checkpointing: true
    row_tokens: 6144
    batch: 32
  r2r_rl: {kind: eval, episodes: r2r_val, checkpoint: rl}
  rxr_rl: {kind: eval, episodes: rxr_val, checkpoint: rl}
  comparison: {kind: report}
