# Every experiment at the small setting. For a text of your own, add -p text FILE.
experiments: all
repeats: 5
baselines: [distillation, untrained teacher]
