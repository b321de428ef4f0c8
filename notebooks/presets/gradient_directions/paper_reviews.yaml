# Amazon's reviews, for a GPU. Point dataset at a folder with five categories' 5-core files.
estimate: true
experiments: [bias, architectures, all_pairs, growth]
repeats: 5
dataset: amazon_reviews
text_length: 100
model: lstm
architectures: [lstm, transformer]
text_width: 128
text_depth: 7
bidirectional: true
lr: 0.001
steps: 2000
batch_size: 256
probe_size: 400
