apiVersion: v2
name: rouse
description: A scale-to-zero gateway
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
