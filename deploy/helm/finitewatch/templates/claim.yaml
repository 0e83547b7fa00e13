{{- if and .Values.cluster.enabled (not .Values.cluster.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "finitewatch.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "finitewatch.labels" . | nindent 4 }}
  annotations:
    # History outlives the release, as a StatefulSet's does.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.storage.className }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.storage.size | quote }}
{{- end }}
