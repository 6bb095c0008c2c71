from collectives.groups.agreeing.agreement import who_has_what as who_has_what
