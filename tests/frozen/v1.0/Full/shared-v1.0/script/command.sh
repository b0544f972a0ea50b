#!/bin/sh
write_full_release
