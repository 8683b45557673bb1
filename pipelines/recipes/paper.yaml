# The paper's Section IV-A, with the extra data of Table I's last row. `data_root` has StreamVLN's layout.
# Settings that the paper does not specify follow StreamVLN.

data_root: data

model:
  backbone: {weights: lmms-lab/LLaVA-Video-7B-Qwen2}
  spatial: {weights: data/checkpoints/cut3r_512_dpt_4_64.pth}
  window: 8
  keyframes: 8
  grid: 14  # 196 tokens per frame, and therefore 196 masked tokens.
  prediction: {queries: 9, layers: 2, gamma: 0.01, alpha: 0.25, beta: 0.75}

embodiment: &robot
  camera: {width: 640, height: 480, hfov: 79, elevation: 1.25}
  step: 0.25
  turn: 15
  sliding: true

simulator: {backend: habitat}
resources: {workers: 8, gpus: 1, cpus: 4}

data:  # The R2R files are those of release v1-3.
  r2r_train: {episodes: datasets/r2r/train/train.json.gz, scenes: scene_datasets}
  r2r_val: {episodes: datasets/r2r/val_unseen/val_unseen.json.gz, scenes: scene_datasets}
  rxr_train: {episodes: datasets/rxr/train/train_guide.json.gz, scenes: scene_datasets, languages: en}
  rxr_val: {episodes: datasets/rxr/val_unseen/val_unseen_guide.json.gz, scenes: scene_datasets, languages: en}
  envdrop_train: {episodes: datasets/envdrop/envdrop.json.gz, scenes: scene_datasets}
  scalevln_train: {episodes: datasets/scalevln/scalevln_subset_150k.json.gz, scenes: scene_datasets}

variants:
  vggt: model.spatial.weights=data/checkpoints/VGGT-1B/model.safetensors
  infinite-vggt: model.spatial.weights=data/checkpoints/StreamVGGT/checkpoints.pth

stages:
  r2r: {kind: import, folder: trajectory_data/R2R, episodes: r2r_train, embodiment: *robot}
  rxr: {kind: import, folder: trajectory_data/RxR, episodes: rxr_train, embodiment: *robot}
  envdrop: {kind: import, folder: trajectory_data/EnvDrop, episodes: envdrop_train, embodiment: *robot}
  cache1: {kind: cache, trajectories: [r2r, rxr, envdrop]}
  train1: &train
    kind: train
    trajectories: [r2r, rxr, envdrop]
    epochs: 1
    windows: 128
    learning_rate: 2e-5
    vision_learning_rate: 5e-6
    warmup: 0.075
    decay_to: 0.925  # The final learning rate is 1.85e-5.
    weight_decay: 0
    colour_jitter: 0.2
    colour_effect_probability: 0.5
    zero: 1
    activation_checkpointing: true
    row_tokens: 6144  # Fits about one 32-frame clip. Each micro-batch also adds 32 GB of float32 gradients.
    published: 479K samples, 560 A800-hours

  dagger:
    kind: dagger
    episodes: [r2r_train, rxr_train, envdrop_train]
    checkpoint: train1
    expert: {recovery_radius: 1.8}
    budget: 260000
    published: 260K windows
  scalevln:
    kind: import
    folder: trajectory_data/ScaleVLN
    episodes: scalevln_train
    embodiment: *robot
    published: 314K windows
  academic_videos:
    kind: questions
    annotations:
      - co-training_data/LLaVA-Video-178K/0_30_s_academic_v0_1/0_30_s_academic_oe_v0_1_qa_processed.json
      - co-training_data/LLaVA-Video-178K/30_60_s_academic_v0_1/30_60_s_academic_oe_v0_1_qa_processed.json
    media: co-training_data/LLaVA-Video-178K
    sources: [nextqa, activitynet, ego4d, charades]
  youtube_videos:
    kind: questions
    annotations: co-training_data/LLaVA-Video-178K/0_30_s_youtube_v0_1/0_30_s_youtube_oe_v0_1_qa_processed.json
    media: co-training_data/LLaVA-Video-178K
    limit: 140000
  scanqa:
    kind: questions
    annotations: co-training_data/ScanNet/scanqa_annotations.json
    media: co-training_data/ScanNet/posed_images
  mmc4:
    kind: questions
    annotations: co-training_data/MMC4-core
    media: co-training_data/MMC4-core/images
    limit: 140000
  cache2:
    kind: cache
    trajectories: [dagger, scalevln]
    questions: &questions [academic_videos, youtube_videos, scanqa, mmc4]
  train2:
    <<: *train
    checkpoint: train1
    trajectories: [r2r, rxr, dagger, scalevln]
    questions: *questions
    question_share: 0.29
    warmup: 0.03
    decay_to: 0
    published: 938K samples, 1,900 A800-hours

  r2r_unseen: {kind: eval, episodes: r2r_val, checkpoint: train2, published: SR 58.9 and SPL 54.0}
  rxr_unseen: {kind: eval, episodes: rxr_val, checkpoint: train2, published: SR 54.6 and SPL 46.2}
  report: {kind: report}
