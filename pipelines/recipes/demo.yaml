# The full pipeline on two CPU cores, in generated houses.
# The model is tiny. Both it and its frozen teachers are randomly initialized.

embodiment:
  camera: {width: 64, height: 48, hfov: 90}

resources: {workers: 2, gpus: 0}

model:
  precision: float32
  grid: 3
  backbone:
    weights: random
    vision:
      image_size: 36
      patch_size: 12
      hidden_size: 64
      intermediate_size: 128
      num_hidden_layers: 1
      num_attention_heads: 1
    language:
      vocab_size: 64
      hidden_size: 64
      intermediate_size: 128
      num_hidden_layers: 3
      num_attention_heads: 4
      num_key_value_heads: 4
      rope_theta: 1000
  spatial:
    weights: random
    image_size: 64
    enc_embed_dim: 16
    enc_depth: 1
    enc_num_heads: 1
    dec_embed_dim: 16
    dec_depth: 1
    dec_num_heads: 1
    state_dec_num_heads: 1
    state_size: 4
    local_mem_size: 2
    local_mem_depth: 1
  fusion: {head_size: 64}
  prediction: {queries: 1, heads: 1, head_size: 16}
  prompt: {opening: "{instruction}", memory: "<|memory|>{memory}", observation: "{frame}<|act|>", closing: ""}

variants:
  vggt: &small_vggt
    - "model.spatial.vggt={img_size: 64, patch_size: 16, embed_dim: 16, total_budget: 136}"
    - "model.spatial.vggt={dino_depth: 1, dino_num_heads: 1, depth: 1, num_heads: 1}"
  infinite-vggt: *small_vggt

stages:
  houses: {kind: generate, houses: 300, episodes_per_scene: 24}
  unseen: {kind: generate, houses: 20, episodes_per_scene: 15}

  demonstrations: {kind: demonstrations, episodes: houses, frames: png}
  cache1: {kind: cache, trajectories: demonstrations, batch: 256}
  train1: &train
    kind: train
    trajectories: demonstrations
    steps: 2800
    windows: 16
    learning_rate: 2e-3
    vision_learning_rate: 1e-3
    row_tokens: 160
    rows: 16
    log_every: 50
    snapshot_every: 1000

  dagger:
    kind: dagger
    episodes: houses
    checkpoint: train1
    budget: 5000
    max_steps: 64
    expert: {recovery_radius: 0.8}  # The expert does not return to a narrowly missed waypoint.
    frames: png
  cache2: {kind: cache, trajectories: dagger, batch: 256}
  train2:
    <<: *train
    trajectories: [demonstrations, dagger]
    checkpoint: train1
    steps: 1800

  stage1: &eval {kind: eval, episodes: unseen, checkpoint: train1, success_distance: 1, max_steps: 120, simulators: 4}
  stage2: {<<: *eval, checkpoint: train2}
  shuffled: {<<: *eval, checkpoint: train2, control: shuffled}
  blind: {<<: *eval, checkpoint: train2, control: blind}
  report: {kind: report}
