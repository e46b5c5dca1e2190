"""OPC UA: the signals as variables, the alarms as conditions, and the inputs."""
