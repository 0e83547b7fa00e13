from prometheus_client.parser import text_string_to_metric_families


class Samples:
    """A parsed scrape. Names are given without `finitewatch_`."""

    def __init__(self, text):
        self.text = text
        self.all = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def matching(self, name, **labels):
        return [
            sample
            for sample in self.all
            if sample.name == f"finitewatch_{name}" and labels.items() <= sample.labels.items()
        ]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.matching(name, **labels))

    def by(self, name, *keys, **labels):
        totals = {}
        for sample in self.matching(name, **labels):
            key = tuple(sample.labels[key] for key in keys) if keys[1:] else sample.labels[keys[0]]
            totals[key] = totals.get(key, 0) + sample.value
        return totals
