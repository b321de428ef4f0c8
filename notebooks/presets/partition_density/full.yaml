# Every experiment at the small setting.
experiments: all
repeats: 4
every_slice: false
depths: [1, 4]
widths: [16, 64]
side_steps: 10000
