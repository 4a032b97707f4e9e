# A check of the connection, not a benchmark. It generates, so it works with any model.
# The eight questions are model-written. With lm-eval 0.4.13, SmolLM2 gets 6 of them here, and all in choose.yaml.
#
#   export UNMASK_API_KEY=$(openssl rand -hex 16)
#   unmask serve HuggingFaceTB/SmolLM2-135M-Instruct --served-model-name unmask &
#   OPENAI_API_KEY=$UNMASK_API_KEY HF_HUB_OFFLINE=1 lm_eval --model local-completions --batch_size 8 \
#     --include_path deploy/lm_eval --tasks unmask_choose,unmask_write \
#     --model_args model=unmask,base_url=http://127.0.0.1:8000/v1/completions,auth_token=$UNMASK_API_KEY
task: unmask_write
dataset_path: json
dataset_kwargs: {data_files: {test: deploy/lm_eval/questions.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: "Question: What is the capital of Italy?\nAnswer: Rome\n\nQuestion: {{question}}\nAnswer:"
doc_to_target: "{{choices[label]}}"
generation_kwargs: {until: ["\n", "."], max_gen_toks: 8}
filter_list: [{name: trimmed, filter: [{function: remove_whitespace}, {function: take_first}]}]
metric_list: [{metric: exact_match, ignore_case: true}]
