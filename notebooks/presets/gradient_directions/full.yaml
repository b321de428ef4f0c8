# Every experiment at the small setting.
experiments: all
repeats: 5
