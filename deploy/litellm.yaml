# Routes LiteLLM's model "diffusion" to `unmask serve --served-model-name unmask`.
model_list:
  - model_name: diffusion
    litellm_params:
      model: hosted_vllm/unmask
      api_base: http://127.0.0.1:8000/v1
      api_key: os.environ/UNMASK_API_KEY

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY
