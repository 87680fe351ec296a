metadata:
  sector_name: Software delivery
  sector_description: Building, shipping and running a web product.
  contradiction_pairs: [[security, performance], [frontend, accessibility], [database, backend], [release, testing]]
specialists:
  - id: frontend
    role: Frontend developer
    description: Builds pages and forms for the browser; mends layout faults on small screens; adds interactive charts
    complexity_affinity: [atomic, simple, moderate]
    avg_latency_ms: 3000
  - id: backend
    role: Backend developer
    description: Writes service endpoints; moves slow work into queued jobs; connects a payment provider
    complexity_affinity: [atomic, simple, moderate, complex]
    avg_latency_ms: 4000
  - id: database
    role: Database engineer
    description: Designs tables and their keys; migrates stored records without downtime; restores lost rows from a backup
    complexity_affinity: [simple, moderate, complex, enterprise]
    avg_latency_ms: 5000
  - id: security
    role: Security reviewer
    description: Hunts for injection holes; rotates leaked credentials; tightens who may see what
    complexity_affinity: [moderate, complex, enterprise]
    avg_latency_ms: 6000
  - id: performance
    role: Performance engineer
    description: Profiles sluggish requests; sizes caches for peak traffic; finds memory leaks
    complexity_affinity: [moderate, complex, enterprise]
    avg_latency_ms: 5000
  - id: testing
    role: Test engineer
    description: Reproduces reported bugs; automates regression checks; steadies flaky suites
    complexity_affinity: [atomic, simple, moderate, complex]
    avg_latency_ms: 3500
  - id: release
    role: Release manager
    description: Schedules a staged rollout; prepares a way to roll back; tags and signs versions
    complexity_affinity: [simple, complex, enterprise]
    avg_latency_ms: 2500
  - id: accessibility
    role: Accessibility auditor
    description: Audits screen reader labels; verifies keyboard navigation; measures colour contrast
    complexity_affinity: [atomic, simple, moderate]
    avg_latency_ms: 3000
  - id: writer
    role: Technical writer
    description: Drafts the user guide; explains changes to customers; rewords confusing error messages
    complexity_affinity: [atomic, simple, enterprise]
    avg_latency_ms: 2000
  - id: operations
    role: Site reliability engineer
    description: Sets up alerts and dashboards; provisions servers in a new region; leads the response to an outage
    complexity_affinity: [moderate, complex, enterprise]
    avg_latency_ms: 4500
