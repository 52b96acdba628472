name: demo
services:
  web:
    image: nginx
    labels:
      rouse.enabled: "true"
      rouse.idle-seconds: "10"
