{{- if not .Values.cluster.enabled }}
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
  # With OrderedReady, an upgrade would wait for ever on the broken pod that it should replace.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "finitewatch.selector" . | nindent 6 }}
  template:
    {{- include "finitewatch.pod" (dict "root" . "role" "") | trim | nindent 4 }}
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
{{- end }}
