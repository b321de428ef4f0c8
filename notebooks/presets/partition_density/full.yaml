# Every experiment at the small setting, with few arms and short side runs. The shipped result.
experiments: all
repeats: 4
every_slice: false
depths: [1, 4]
widths: [16, 64]
side_steps: 5000
