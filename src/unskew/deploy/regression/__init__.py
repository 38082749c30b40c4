"""A regression at real sites. It has a study's keys, masks and transports, and its own packets.

describe -> Description       what the site's variables look like
ask      -> sums, Details     the site's likelihood at one point
close    -> nothing           the results, for the site to keep
"""
