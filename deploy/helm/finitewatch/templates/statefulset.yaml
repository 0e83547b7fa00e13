{{- $scheme := .Values.secretName | empty | ternary "HTTP" "HTTPS" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "finitewatch.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "finitewatch.labels" . | nindent 4 }}
spec:
  # All ranks of a job must reach the same daemon.
  replicas: 1
  serviceName: {{ include "finitewatch.name" . }}
  # Or an upgrade would wait for ever on the pod that it is meant to mend.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "finitewatch.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "finitewatch.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      # The daemon takes up to 25 seconds.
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
          args: [serve, --config, /etc/finitewatch/config/config.yaml]
          ports:
            - {name: records, containerPort: 19410}
            - {name: http, containerPort: 19411}
          # Only readiness asks /-/ready: a restart mends neither a long replay nor a full disk.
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
            httpGet: {path: /-/ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/finitewatch}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/finitewatch/config, readOnly: true}
            {{- if .Values.secretName }}
            - {name: secret, mountPath: /etc/finitewatch/secret, readOnly: true}
            {{- end }}
      volumes:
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
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.storage.size | quote }}
