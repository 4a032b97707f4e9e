# Routes LiteLLM's model "diffusion" to `unmask serve --served-model-name unmask`.
# With LiteLLM 1.108, answers equalled the server's own, and extra fields and drafts passed through.
# The LITELLM_LOCAL_ variables stop its remote look-ups.
#
#   export UNMASK_API_KEY=$(openssl rand -hex 16) LITELLM_MASTER_KEY=sk-$(openssl rand -hex 16)
#   export LITELLM_LOCAL_{MODEL_COST_MAP,ANTHROPIC_BETA_HEADERS,AUTOROUTER_PRESETS,BLOG_POSTS,POLICY_TEMPLATES}=True
#   unmask serve HuggingFaceTB/SmolLM2-135M-Instruct --served-model-name unmask &
#   litellm --config deploy/litellm.yaml --host 127.0.0.1 --port 4000
model_list:
  - model_name: diffusion
    litellm_params:
      model: hosted_vllm/unmask
      api_base: http://127.0.0.1:8000/v1
      api_key: os.environ/UNMASK_API_KEY

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY
