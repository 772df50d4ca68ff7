# Several vLLM or llama.cpp replicas of one model, behind the name "replicas". See docs/models.md.
#
#   REPLICA_MODEL         hosted_vllm/ and the name that the replicas serve; the prefix also suits llama.cpp
#   REPLICA_1 ... _4      their addresses, such as http://gpu1:8000/v1; set all four, or delete or add entries
#   LITELLM_MASTER_KEY    the key that clients send
#
#   LITELLM_LOCAL_MODEL_COST_MAP=True litellm --config deploy/litellm.yaml --host 127.0.0.1 --port 4000
#
# That variable stops the download of a price table, which happens before this file is read.

model_list:
  - model_name: replicas
    litellm_params: {model: os.environ/REPLICA_MODEL, api_base: os.environ/REPLICA_1}
    model_info: {id: replica-1}
  - model_name: replicas
    litellm_params: {model: os.environ/REPLICA_MODEL, api_base: os.environ/REPLICA_2}
    model_info: {id: replica-2}
  - model_name: replicas
    litellm_params: {model: os.environ/REPLICA_MODEL, api_base: os.environ/REPLICA_3}
    model_info: {id: replica-3}
  - model_name: replicas
    litellm_params: {model: os.environ/REPLICA_MODEL, api_base: os.environ/REPLICA_4}
    model_info: {id: replica-4}

router_settings:
  # A batch ends when its slowest replica does, so even queues matter most. Each replica computes a shared prefix
  # once; pinning a prefix to one replica would idle the others, since a batch holds few prefixes.
  routing_strategy: least-busy
  # shotsmith retries, and counts each attempt. A retry made here would pass unseen by its budget.
  num_retries: 0
  # A dead replica fails at once, so it always looks the least busy: take it out on its first failure.
  allowed_fails: 0
  # Seconds. Keep it under shotsmith's patience (60), so that a run outlasts a fault that touches every replica.
  cooldown_time: 30
  # Under shotsmith's own 120 s, so that the proxy sees a hung replica fail and cools it down.
  timeout: 100

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY

environment_variables:
  LITELLM_TELEMETRY_DISABLED: "true"
  # LiteLLM sends the prompts of an entry with no address to OpenAI. This is no URL, so such an entry fails instead.
  HOSTED_VLLM_API_BASE: a-REPLICA-variable-is-not-set
