{{/* A pod's template. Takes the root and the role, which is empty for a single daemon. */}}
{{- define "finitewatch.pod" -}}
{{- $role := .role }}
{{- with $root := .root }}
{{- $scheme := .Values.secretName | empty | ternary "HTTP" "HTTPS" }}
{{- $natsSecret := and $role .Values.cluster.nats.secretName -}}
metadata:
  labels:
    {{- include "finitewatch.labels" . | nindent 4 }}
    {{- with $role }}
    app.kubernetes.io/component: {{ . }}
    {{- end }}
  annotations:
    checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum | quote }}
    {{- with .Values.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  # The daemon takes up to 25 seconds to stop.
  terminationGracePeriodSeconds: 35
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile:
      type: RuntimeDefault
  containers:
    - name: finitewatch
      image: "{{ required "set image.repository to where you pushed the image of deploy/Dockerfile" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args: [serve, {{ with $role }}--role, {{ . }}, {{ end }}--config, /etc/finitewatch/config/config.yaml]
      ports:
        {{- if ne $role "worker" }}
        - {name: records, containerPort: 19410}
        {{- end }}
        - {name: http, containerPort: 19411}
      # Only readiness asks /-/ready: a restart fixes neither a long replay nor a full disk.
      startupProbe:
        httpGet: {path: /-/healthy, port: http, scheme: {{ $scheme }}}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 120
      livenessProbe:
        httpGet: {path: /-/healthy, port: http, scheme: {{ $scheme }}}
        periodSeconds: 20
        timeoutSeconds: 10
        failureThreshold: 6
      readinessProbe:
        {{- /* One full stream makes every collector not ready, though they can still take other jobs. */}}
        httpGet: {path: {{ empty $role | ternary "/-/ready" "/-/healthy" }}, port: http, scheme: {{ $scheme }}}
        periodSeconds: 10
        timeoutSeconds: 5
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      resources:
        {{- eq $role "collector" | ternary .Values.cluster.collectorResources .Values.resources | toYaml | nindent 8 }}
      volumeMounts:
        {{- if ne $role "collector" }}
        - {name: data, mountPath: /var/lib/finitewatch}
        {{- end }}
        - {name: tmp, mountPath: /tmp}
        - {name: config, mountPath: /etc/finitewatch/config, readOnly: true}
        {{- if .Values.secretName }}
        - {name: secret, mountPath: /etc/finitewatch/secret, readOnly: true}
        {{- end }}
        {{- if $natsSecret }}
        - {name: nats, mountPath: /etc/finitewatch/nats, readOnly: true}
        {{- end }}
  {{- with $role }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "finitewatch.selector" $root | nindent 10 }}
          app.kubernetes.io/component: {{ . }}
  {{- end }}
  volumes:
    {{- if eq $role "worker" }}
    - name: data
      persistentVolumeClaim:
        claimName: {{ .Values.cluster.existingClaim | default (include "finitewatch.name" .) | quote }}
    {{- end }}
    {{- with $natsSecret }}
    - name: nats
      secret:
        secretName: {{ . | quote }}
        defaultMode: 288  # 0440
    {{- end }}
    - name: tmp
      emptyDir: {}
    - name: config
      configMap:
        name: {{ include "finitewatch.name" . }}
    {{- with .Values.secretName }}
    - name: secret
      secret:
        secretName: {{ . | quote }}
        defaultMode: 288  # 0440
    {{- end }}
  {{- with .Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ . | quote }}
    {{- end }}
  {{- end }}
  {{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
  {{- with get $root.Values $field }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
{{- end }}
{{- end }}
