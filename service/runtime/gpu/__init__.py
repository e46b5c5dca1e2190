"""The GPU process, which holds the station's only CUDA context and detects pins for every line.

service    `supervisor`  starts the process on demand, and kills it when its heartbeat stops
worker     `client`      sends frames through `channel`, and runs detection's host steps
process    `process`     serves each channel in a thread; `engine` batches their frames
"""
