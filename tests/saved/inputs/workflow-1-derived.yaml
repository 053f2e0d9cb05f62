base: workflow-1.yaml
parameters: {duration_s: 10}
drop: [speech]
stages:
  - {name: check, time_s: 1, before: text}
