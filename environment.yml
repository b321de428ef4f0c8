# conda env create -f environment.yml && conda activate inductive-bias-lab && pip install --no-deps -e .
name: inductive-bias-lab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - beautifulsoup4>=4.13
  - cloudpickle>=3.0
  - filelock>=3.13
  - greenlet>=3.0
  - h5netcdf>=1.8
  - h5py
  - ipykernel>=6.17
  - ipywidgets>=7.7
  - jinja2>=3.1
  - jupyterlab>=4.2
  - latex2mathml>=3.77
  - loky>=3.5
  - matplotlib-base>=3.9
  - nbconvert-core>=7.16.5
  - numpy>=2.0
  - pandas>=2.2
  - papermill>=2.6
  - pillow>=10.1
  - psutil>=5.9
  - pydantic>=2.8
  - pytorch>=2.9
  - pyyaml>=6.0
  - safetensors>=0.4
  - scipy>=1.13
  - torchvision>=0.24
  - tqdm>=4.66
  - xarray>=2025.10
  # For sweeps on several workers
  - distributed>=2025.1
  # For Parquet, Feather and Excel files
  - pyarrow>=16
  - python-calamine>=0.2
  # For installing and testing
  - hatchling>=1.27
  - mypy
  - nbval>=0.11
  - openpyxl>=3.1
  - pip
  - pytest>=8
  - pytest-xdist
  - python-build
  - ruff
  - transformers>=4.56
