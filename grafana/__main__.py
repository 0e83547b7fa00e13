from pathlib import Path

from grafana.files import dashboard_files

for name, text in dashboard_files().items():
    (Path(__file__).parent / "dashboards" / name).write_text(text, encoding="utf-8")
