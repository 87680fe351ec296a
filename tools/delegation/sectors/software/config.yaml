sector:
  use_llm_task_generation: false
  task_cache_size: 50
curriculum:
  phase1_task_types: [atomic, simple]
  phase2_task_types: [moderate]
  phase3_task_types: [complex, enterprise]
  phase_advance_window: 200
  phase_min_episodes: 500
  phase1_advance_threshold: 0.6
  phase2_advance_threshold: 0.8
