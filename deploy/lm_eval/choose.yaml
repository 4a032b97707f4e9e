# A check of the connection, not a benchmark: multiple choice.
task: unmask_choose
dataset_path: json
dataset_kwargs: {data_files: {test: deploy/lm_eval/questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: label
metric_list: [{metric: acc}]
