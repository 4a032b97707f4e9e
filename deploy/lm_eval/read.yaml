# A check of the connection, not a benchmark: the likelihood of whole texts.
task: unmask_read
dataset_path: json
dataset_kwargs: {data_files: {test: deploy/lm_eval/questions.jsonl}}
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{question}} {{choices[label]}}."
metric_list: [{metric: bits_per_byte}]
