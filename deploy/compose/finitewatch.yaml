# A published port reaches the container's own address, not its loopback.
listen: tcp://0.0.0.0:19410
http: 0.0.0.0:19411
insecure: true
external_url: http://127.0.0.1:19411
