# A check of the connection, not a benchmark: generation. The eight questions are model-written.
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
