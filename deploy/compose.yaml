# Put line.toml, its calibration and plant.toml in ./config, and the camera maker's GenTL producer
# with its libraries in ./producer. For a USB3 camera, install 70-pinpitch.rules on the host, and
# put the number that `getent group video` shows in a file ./.env, as VIDEO_GID=44.
services:
  prepare: # lets the service's group save a calibration in ./config, whoever owns that directory
    image: python:3.14-slim-bookworm
    command: sh -c "chgrp -R 10001 /config && chmod -R g+rX /config && chmod g+ws /config"
    network_mode: none
    volumes:
      - ./config:/config
  pinpitch:
    build:
      context: ..
      target: cpu # "cuda" for a GPU, together with the reservation below
    command: serve --config /config/line.toml --plant /config/plant.toml --data /data --host 0.0.0.0 --json-logs
    depends_on:
      prepare: { condition: service_completed_successfully }
    restart: unless-stopped
    init: true
    logging: # Docker's default log grows without limit
      driver: json-file
      options: { max-size: 10m, max-file: "5" }
    network_mode: host # GigE discovery needs it, and so do the lists of PLC addresses
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    device_cgroup_rules: ["c 189:* rmw"] # USB3 Vision cameras, also after a replug
    group_add: ["${VIDEO_GID:-44}"] # the host's group video, which may open them
    environment:
      LD_LIBRARY_PATH: /opt/producer
    volumes:
      - ./config:/config
      - ./producer:/opt/producer:ro
      - /dev/bus/usb:/dev/bus/usb
      - /etc/localtime:/etc/localtime:ro # the weekly report's 06:00 would otherwise be UTC
      - data:/data
      - /tmp # on disk, not a tmpfs: uploads of up to 4 GB are spooled here
    # deploy:
    #   resources:
    #     reservations:
    #       devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
volumes:
  data:
