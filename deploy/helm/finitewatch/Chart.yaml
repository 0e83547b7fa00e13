apiVersion: v2
name: finitewatch
description: Streaming NaN/Inf telemetry and live rooflines for GPU clusters
type: application
version: 0.1.0
appVersion: 0.1.0
