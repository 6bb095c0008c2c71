from collectives.groups.launching.crew import Crew as Crew
