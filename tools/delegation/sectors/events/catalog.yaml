metadata:
  sector_name: Event production
  sector_description: Putting on conferences, festivals and weddings.
  contradiction_pairs: [[treasurer, caterer], [marshal, decorator], [programmer, technician], [scout, dispatcher]]
specialists:
  - id: scout
    role: Venue scout
    description: Shortlists halls for the expected crowd; negotiates the hire of a site; finds shelter in case of rain
    complexity_affinity: [atomic, simple, moderate, complex]
    avg_latency_ms: 6000
  - id: caterer
    role: Head caterer
    description: Plans menus around allergies; staffs the bars and buffets; orders drinks by the head
    complexity_affinity: [atomic, simple, moderate, enterprise]
    avg_latency_ms: 4000
  - id: treasurer
    role: Event treasurer
    description: Draws up the budget; settles suppliers' invoices; prices tickets to break even
    complexity_affinity: [simple, moderate, complex, enterprise]
    avg_latency_ms: 3000
  - id: marshal
    role: Safety marshal
    description: Maps evacuation routes; posts stewards and first aiders; caps how many may enter each room
    complexity_affinity: [moderate, complex, enterprise]
    avg_latency_ms: 5000
  - id: decorator
    role: Set decorator
    description: Arranges flowers and drapes; lays out tables and seating; dresses the entrance to match a theme
    complexity_affinity: [atomic, simple, moderate]
    avg_latency_ms: 3500
  - id: technician
    role: Stage technician
    description: Rigs lights and microphones; streams talks to remote viewers; supplies power to outdoor stages
    complexity_affinity: [simple, moderate, complex]
    avg_latency_ms: 4500
  - id: programmer
    role: Programme curator
    description: Books speakers and performers; orders the running times; replaces an act that has cancelled
    complexity_affinity: [moderate, complex, enterprise]
    avg_latency_ms: 5500
  - id: publicist
    role: Press officer
    description: Announces the date to newspapers; designs posters and invitations; answers journalists
    complexity_affinity: [atomic, simple, complex]
    avg_latency_ms: 2500
  - id: dispatcher
    role: Transport dispatcher
    description: Runs shuttle buses from the station; marks out parking; times lorry deliveries
    complexity_affinity: [atomic, moderate, enterprise]
    avg_latency_ms: 3000
  - id: solicitor
    role: Licensing solicitor
    description: Applies for council permits; reviews contracts for liability; clears the rights to recorded music
    complexity_affinity: [simple, complex, enterprise]
    avg_latency_ms: 7000
