"""Every target by name. A target makes its samples in the folder that it is given."""

from fuzz import configs, grpc_frames, model_files, requests, values

TARGETS = model_files.TARGETS | configs.TARGETS | requests.TARGETS | grpc_frames.TARGETS | values.TARGETS
